"""Work on stored threads, one at a time: converting, moving, pruning, checking and inspecting.

A job reads a thread from one snapshot, and prepares and checks its result without any lock. It
then writes in one short transaction. It never takes a hold, so killing it leaves nothing busy.
"""
