"""The `claims` notebook's instruments.

verdicts       what a claim, a test and a check are, and the rule that gives a verdict
catalogue      all the claims, and the paper's figure on which each rests
samples        the problems that the tests share
search         C1, C2, C3 and C10: the search backward from the goal
patching_maps  C4 and C8: where the effect of a changed goal or edge is
stopping       C5: how the search stops
among_edges    C6, C7 and C11: what the edges read of each other
last_layers    C9: the attention of layers 4 and 5
known_answers  the tests, tried on models whose circuit is known
routes         whether the cycle model's heads serve several routes at once
summary        the results in words, and in a picture
"""
