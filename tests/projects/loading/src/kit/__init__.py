from kit.graph import graph as graph
