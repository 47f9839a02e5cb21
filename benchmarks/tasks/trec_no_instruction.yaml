# The TREC template without its instruction, after which SmolLM2-135M nearly always gives one label.
task: trec_no_instruction
dataset_path: SetFit/TREC-QC
training_split: train
test_split: test
process_docs: !function utils.shuffled
output_type: multiple_choice
doc_to_text: "Question: {{text}}\nAnswer Type:"
doc_to_choice: [Number, Location, Person, Description, Entity, Abbreviation]
doc_to_target: "{{['NUM', 'LOC', 'HUM', 'DESC', 'ENTY', 'ABBR'].index(label_coarse_original)}}"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
