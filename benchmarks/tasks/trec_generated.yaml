# TREC with an answer that the model writes, where the paper's template compares six choices.
task: trec_generated
dataset_path: SetFit/TREC-QC
training_split: train
test_split: test
output_type: generate_until
doc_to_text: "Question: {{text}}\nAnswer Type:"
doc_to_choice: ["Number", "Location", "Person", "Description", "Entity", "Abbreviation"]
doc_to_target: "{{['NUM', 'LOC', 'HUM', 'DESC', 'ENTY', 'ABBR'].index(label_coarse_original)}}"
generation_kwargs: {until: ["\n"], max_gen_toks: 4, do_sample: false}
filter_list:
  - name: trimmed
    filter: [{function: remove_whitespace}, {function: take_first}]
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
