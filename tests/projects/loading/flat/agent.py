from forms import answering

from .words import WORD

graph = answering(WORD)
