# Liu and Wang 2023.
task: agnews_cbs_maxig
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: agnews
  paper: maxig
  selector: cbs_maxig
  num_fewshot: 1
  pool: 100
  dev: 200
  test: 300
dataset_path: fancyzhx/ag_news
training_split: train
test_split: test
output_type: multiple_choice
doc_to_text: "Article: {{text}}\nAnswer:"
doc_to_choice: ["World", "Sports", "Business", "Technology"]
doc_to_target: label
fewshot_delimiter: "\n\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
