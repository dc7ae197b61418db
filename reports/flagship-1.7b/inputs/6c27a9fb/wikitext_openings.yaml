# An lm-eval task: perplexity on the opening of each of WikiText's test articles, for machines that read slowly.
task: wikitext_openings
dataset_path: EleutherAI/wikitext_document_level
dataset_name: wikitext-2-raw-v1
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{ page[:1400] | trim }}"
metric_list:
  - {metric: word_perplexity, aggregation: weighted_perplexity, higher_is_better: false}
