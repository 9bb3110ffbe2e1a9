from forms import answering

graph = answering("named_like_a_library")
