# Liu and Wang 2023.
task: trec_cbs_maxig
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: trec
  paper: maxig
  selector: cbs_maxig
  num_fewshot: 1
  pool: 100
  dev: 200
  test: 300
dataset_path: SetFit/TREC-QC
training_split: train
test_split: test
output_type: multiple_choice
description: "Classify the questions based on whether their answer type is a Number, Location, Person, Description, Entity, or Abbreviation.\n\n"
doc_to_text: "Question: {{text}}\nAnswer Type:"
doc_to_choice: ["Number", "Location", "Person", "Description", "Entity", "Abbreviation"]
# On the hub, `label` is the fine class.
doc_to_target: "{{['NUM', 'LOC', 'HUM', 'DESC', 'ENTY', 'ABBR'].index(label_coarse_original)}}"
fewshot_delimiter: "\n\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
