# Nguyen and Wong 2023. The full stop after the hypothesis, often its second, is the paper's.
task: superglue_rte_influence
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: superglue_rte
  paper: influences
  selector: influence
  num_fewshot: 12
  pool: 400
  dev: 200
  test: 500
  balanced: true
dataset_path: aps/super_glue
dataset_name: rte
training_split: train
validation_split: validation
output_type: multiple_choice
doc_to_text: "{{premise}}\nquestion: {{hypothesis}}. true or false?\nanswer:"
doc_to_choice: ["true", "false"]
doc_to_target: label
fewshot_delimiter: "\n###\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
