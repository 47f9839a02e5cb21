# Liu and Wang 2023. On the Hub, `content` starts with a space.
task: dbpedia_cbs_maxig
class: !function lm_eval_icl_select.harness.task.SelectionTask
icl:
  name: dbpedia
  paper: maxig
  selector: cbs_maxig
  num_fewshot: 1
  pool: 100
  dev: 200
  test: 300
dataset_path: fancyzhx/dbpedia_14
dataset_name: dbpedia_14
training_split: train
test_split: test
output_type: multiple_choice
description: "Classify the documents based on whether they are about a Company, School, Artist, Athlete, Politician, Transportation, Building, Nature, Village, Animal, Plant, Album, Film, or Book.\n\n"
doc_to_text: "Article: {{content | trim}}\nAnswer:"
doc_to_choice: ["Company", "School", "Artist", "Athlete", "Politician", "Transportation", "Building", "Nature", "Village", "Animal", "Plant", "Album", "Film", "Book"]
doc_to_target: label
fewshot_delimiter: "\n\n"
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
metadata:
  version: 1.0
