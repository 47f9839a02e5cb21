# Banking77 (Casanueva et al. 2020, CC BY 4.0), from two CSV files in the working directory.
task: banking77_csv
custom_dataset: !function utils.banking77
training_split: train
test_split: test
process_docs: !function utils.shuffled
output_type: multiple_choice
doc_to_text: "Message: {{text}}\nIntent:"
doc_to_choice: choices
doc_to_target: label
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
