from forms import answering

from ..counter import IMPORTS

graph = answering(lambda: IMPORTS)
