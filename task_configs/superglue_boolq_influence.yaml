# Nguyen and Wong 2023.
task: superglue_boolq_influence
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: superglue_boolq
  paper: influences
  selector: influence
  num_fewshot: 10
  pool: 400
  dev: 200
  test: 500
  balanced: true
dataset_path: aps/super_glue
dataset_name: boolq
training_split: train
validation_split: validation
output_type: multiple_choice
doc_to_text: "{{passage}}\nquestion: {{question}}?\nanswer:"
doc_to_choice: ["no", "yes"]
doc_to_target: label
fewshot_delimiter: "\n###\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
