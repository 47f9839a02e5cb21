# Help-desk messages that ship with the package. They are model-written and model-labelled.
task: demo_influence
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: demo
  selector: influence
  num_fewshot: 4
  pool: 24
  dev: 32
  test: 80
  balanced: true
custom_dataset: !function lm_eval_icl_select.demo_data.load
training_split: train
test_split: test
output_type: multiple_choice
doc_to_text: "Message: {{text}}\nTeam:"
doc_to_choice: ["Billing", "Shipping", "Account", "Technical"]
doc_to_target: team
fewshot_delimiter: "\n\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
