"""Jobs of three PEs that wait for ever, and one that only seems to. The argument is a case."""

import sys
import threading
import time

import symheap as s

CASE = sys.argv[1]

with s.init() as context:
    me, word = context.my_pe, s.array([2])
    print("fault at", time.time(), flush=True)
    # A thread that nothing wakes does not hide a deadlock.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    if me == 1 and CASE == "timer":
        threading.Timer(2.2, s.atomic_add, (word, 3, me)).start()
    if CASE == "sizes":
        s.zeros(4 + (me == 1), "int32")
    if me == 1:
        s.wait_until(word, s.ComparisonType.CMP_GE, 5)  # wait
    s.barrier_all()  # barrier
