from forms import answering

from .counter import IMPORTS

IMPORTS.append(__name__)
graph = answering(lambda: IMPORTS)
