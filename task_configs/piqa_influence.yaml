# Nguyen and Wong 2023.
task: piqa_influence
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: piqa
  paper: influences
  selector: influence
  num_fewshot: 38
  pool: 400
  dev: 200
  test: 500
dataset_path: baber/piqa
training_split: train
validation_split: validation
output_type: multiple_choice
doc_to_text: "Goal: {{goal}}\nAnswer:"
doc_to_choice: "{{[sol1, sol2]}}"
doc_to_target: label
fewshot_delimiter: "\n###\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
