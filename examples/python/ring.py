import numpy as np

import symheap

with symheap.init() as job:
    inbox, total = symheap.zeros(3, "int64"), symheap.zeros(3, "int64")
    symheap.put(inbox, np.full(3, job.my_pe), (job.my_pe + 1) % job.n_pes)
    symheap.barrier_all()
    symheap.reduce(symheap.Teams.TEAM_WORLD, total, inbox, "sum")
    print(f"PE {job.my_pe} got {np.asarray(inbox)}, and the total is {np.asarray(total)}")
