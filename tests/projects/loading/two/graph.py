from forms import answering

graph = answering("two")
