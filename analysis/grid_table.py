"""Print RA, SA and ASR with some settings down the rows, and others across the columns."""

from fedrbn_ray.cli.analysis import table_script

if __name__ == "__main__":
    table_script("grid", __doc__)
