"""Print the scores of AT users beside those of ST users, by domain."""

from fedrbn_ray.cli.analysis import table_script

if __name__ == "__main__":
    table_script("domains", __doc__)
