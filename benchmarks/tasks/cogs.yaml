# COGS (Kim and Linzen 2020, MIT), from two CSV files in the working directory.
task: cogs_csv
dataset_path: csv
dataset_kwargs:
  data_files: {train: cogs_train.csv, test: cogs_test.csv}
training_split: train
test_split: test
output_type: generate_until
doc_to_text: "Sentence: {{sentence}}\nLogical form:"
doc_to_target: logical_form
generation_kwargs: {until: ["\n"], max_gen_toks: 128, do_sample: false}
filter_list:
  - name: stripped
    filter: [{function: remove_whitespace}, {function: take_first}]
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
