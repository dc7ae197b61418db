task: "wikitext_openings"
class: !function quantstudy.accuracy.as_studied.AsStudied
