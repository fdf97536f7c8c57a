"""Print RA, SA and MACs for every point of some runs."""

from fedrbn_ray.cli.analysis import table_script

if __name__ == "__main__":
    table_script("summary", __doc__)
