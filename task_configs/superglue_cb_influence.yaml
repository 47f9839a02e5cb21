# Nguyen and Wong 2023. The template of its order study. The sizes are ours.
task: superglue_cb_influence
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: superglue_cb
  paper: influences
  selector: influence
  num_fewshot: 4
  pool: 100
  dev: 56
  test: 150
dataset_path: aps/super_glue
dataset_name: cb
training_split: train
validation_split: validation
output_type: multiple_choice
doc_to_text: "{{premise}}\nquestion: {{hypothesis}}. true, false, or neither?\nanswer:"
doc_to_choice: ["true", "false", "neither"]
doc_to_target: label
fewshot_delimiter: "\n###\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
