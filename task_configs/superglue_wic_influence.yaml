# Nguyen and Wong 2023.
task: superglue_wic_influence
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: superglue_wic
  paper: influences
  selector: influence
  num_fewshot: 32
  pool: 400
  dev: 200
  test: 500
  balanced: true
dataset_path: aps/super_glue
dataset_name: wic
training_split: train
validation_split: validation
output_type: multiple_choice
doc_to_text: "{{sentence1}}\n{{sentence2}}\nquestion: Is the word '{{word}}' used in the same sense in the two sentences above?\nanswer:"
doc_to_choice: ["false", "true"]
doc_to_target: label
fewshot_delimiter: "\n###\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
