# Nguyen and Wong 2023. The label is an index written as text.
task: hellaswag_influence
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: hellaswag
  paper: influences
  selector: influence
  num_fewshot: 18
  pool: 400
  dev: 200
  test: 500
dataset_path: Rowan/hellaswag
training_split: train
validation_split: validation
output_type: multiple_choice
doc_to_text: "Context: {{activity_label}}: {{ctx}}\nAnswer:"
doc_to_choice: "endings"
doc_to_target: "{{label}}"
fewshot_delimiter: "\n###\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
