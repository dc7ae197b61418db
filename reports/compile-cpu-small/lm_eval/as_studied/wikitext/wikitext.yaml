task: "wikitext"
class: !function quantstudy.accuracy.as_studied.AsStudied
