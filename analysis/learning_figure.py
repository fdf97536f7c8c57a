"""Draw the validation scores and the training loss against the round."""

from fedrbn_ray.cli.analysis import figure_script

if __name__ == "__main__":
    figure_script("learning", __doc__)
