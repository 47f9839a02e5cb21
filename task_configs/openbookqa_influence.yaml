# Nguyen and Wong 2023.
task: openbookqa_influence
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: openbookqa
  paper: influences
  selector: influence
  num_fewshot: 52
  pool: 400
  dev: 200
  test: 500
dataset_path: allenai/openbookqa
dataset_name: main
training_split: train
validation_split: validation
output_type: multiple_choice
doc_to_text: "Context: {{question_stem}}\nAnswer:"
doc_to_choice: "{{choices.text}}"
doc_to_target: "{{choices.label.index(answerKey.strip())}}"
fewshot_delimiter: "\n###\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
