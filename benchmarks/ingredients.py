"""What each ingredient of the default MGP-MS's imputations buys, within PhysioNet 2012 set A."""

import numpy as np
from harness import cached, challenge, show, trained
from imputation import last_in_each_hour, median_error

from pyro_ehr import Cohort
from pyro_ehr.inference import Posterior
from pyro_ehr.nn.emission import GaussianEmission


def imputation():
    """On the first fold of imputation.py, which must have run."""
    values, cells = last_in_each_hour(challenge("a")), cached("imputation-MGP-MS-0", None)["cells"]
    cohort = Cohort.from_arrays(values, challenge("a").features)
    order = np.random.default_rng(0).permutation(len(cohort))
    test, train = cohort.select(order[:800]), cohort.select(order[1200:])
    whole = trained("imputation0", "MGP-MS", train)
    whole.model.emission = GaussianEmission()
    gaussian = Posterior(whole.model, whole.guide)
    one_scale = trained("one-scale", "MGP-MS", train, settings={"kernel": "ou", "emission": "gaussian"})
    errors = {"default": cells["median error"]}
    for name, posterior in {"without the emission": gaussian, "and with one OU kernel": one_scale}.items():
        errors[name] = median_error(posterior, values, test, cells) / cells["feature_sd"]
    return {name: {"MAE": error.mean()} for name, error in errors.items()}


if __name__ == "__main__":
    show("Imputation", cached("ingredients-imputation", imputation), 4)
