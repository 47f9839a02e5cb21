# Liu and Wang 2023.
task: cb_cbs_maxig
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: cb
  paper: maxig
  selector: cbs_maxig
  num_fewshot: 1
  pool: 100
  dev: 200
  test: 300
dataset_path: aps/super_glue
dataset_name: cb
training_split: train
test_split: validation
output_type: multiple_choice
doc_to_text: "{{premise}}\nquestion: {{hypothesis}}. True, False, or Neither?\nanswer:"
doc_to_choice: ["True", "False", "Neither"]
doc_to_target: label
fewshot_delimiter: "\n\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
