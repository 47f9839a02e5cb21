# Liu and Wang 2023.
task: sst2_cbs_maxig
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: sst2
  paper: maxig
  selector: cbs_maxig
  num_fewshot: 1
  pool: 100
  dev: 200
  test: 300
dataset_path: SetFit/sst2
training_split: train
test_split: test
output_type: multiple_choice
doc_to_text: "Review: {{text}}\nSentiment:"
doc_to_choice: ["Negative", "Positive"]
doc_to_target: label
fewshot_delimiter: "\n\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
