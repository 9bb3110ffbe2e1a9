WORD = __name__
