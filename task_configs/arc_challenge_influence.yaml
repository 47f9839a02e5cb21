# Nguyen and Wong 2023. Some answer keys are digits, so the key is looked up.
task: arc_challenge_influence
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: arc_challenge
  paper: influences
  selector: influence
  num_fewshot: 46
  pool: 400
  dev: 200
  test: 500
dataset_path: allenai/ai2_arc
dataset_name: ARC-Challenge
training_split: train
validation_split: validation
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: "{{choices.text}}"
doc_to_target: "{{choices.label.index(answerKey)}}"
fewshot_delimiter: "\n###\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
