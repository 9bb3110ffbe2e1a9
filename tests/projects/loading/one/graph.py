from forms import answering

graph = answering("one")
