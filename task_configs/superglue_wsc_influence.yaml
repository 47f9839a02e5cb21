# Nguyen and Wong 2023.
task: superglue_wsc_influence
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: superglue_wsc
  paper: influences
  selector: influence
  num_fewshot: 32
  pool: 400
  dev: 104
  test: 154
  balanced: true
dataset_path: aps/super_glue
dataset_name: wsc.fixed
training_split: train
validation_split: validation
output_type: multiple_choice
doc_to_text: "Passage: {{text}}\nQuestion: In the passage above, does the pronoun '{{span2_text}}' refer to {{span1_text}}?\nAnswer:"
doc_to_choice: ["false", "true"]
doc_to_target: label
fewshot_delimiter: "\n###\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
