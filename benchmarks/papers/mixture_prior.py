"""CAL with a learned Gaussian mixture prior, beside the standard Gaussian.

The mixture is fitted to the codes by maximum likelihood, and the discriminators sample from it. Models are evaluated
on valid.
"""

import argparse
from typing import ClassVar

import torch
from torch import Tensor, distributions

import kinrec
from benchmarks.support.datasets import MULTI_DOMAIN_BENCHMARKS, get_benchmark
from benchmarks.support.results import print_header, print_row
from kinrec.models.cal.autoencoder import Codes
from kinrec.models.cal.trainer import CALTrainer

COMPONENT_COUNT, PRIOR_LEARNING_RATE = 10, 0.03


class MixtureTrainer(CALTrainer):
    prior_optimizer: torch.optim.Optimizer | None = None

    def sample_prior(self, codes: Codes) -> Tensor:
        """Take one maximum-likelihood step on `codes`, and return one sample of the mixture per code."""
        vectors = codes.vectors.detach()[codes.is_observed]
        if self.prior_optimizer is None:
            means = vectors[torch.randint(len(vectors), (COMPONENT_COUNT,))]
            initial_values = torch.zeros(COMPONENT_COUNT), means, torch.zeros_like(means)
            self.prior_parameters = [value.requires_grad_() for value in initial_values]
            self.prior_optimizer = torch.optim.Adam(self.prior_parameters, PRIOR_LEARNING_RATE)
        logits, means, log_scales = self.prior_parameters
        components = distributions.Independent(distributions.Normal(means, log_scales.exp()), 1)
        mixture = distributions.MixtureSameFamily(distributions.Categorical(logits=logits), components)
        self.prior_optimizer.zero_grad()
        (-mixture.log_prob(vectors).mean()).backward()
        self.prior_optimizer.step()
        return mixture.sample(codes.is_observed.shape)


class MixtureCAL(kinrec.CAL):
    name: ClassVar[str] = "cal with a mixture prior"

    def get_trainer_class(self) -> type[CALTrainer]:
        return MixtureTrainer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=2)


def run_suite(arguments: argparse.Namespace) -> None:
    print_header("Benchmark", "Domain", "Gaussian", "Mixture", "Change", "p")
    for name in MULTI_DOMAIN_BENCHMARKS:
        train, holdout = get_benchmark(name).read_split(use_validation=True)
        split = kinrec.Split.given(train, test=holdout)
        ials_params = kinrec.fit(split.dataset, "ials", other_domain_weight=1).training.chosen
        models = {"gaussian": kinrec.CAL(ials=ials_params), "mixture": MixtureCAL(ials=ials_params)}
        metrics = kinrec.compare(split, models, k=10, seeds=arguments.seeds).metrics
        ndcg_rows = metrics.filter(metric="ndcg", activity="all")
        for (domain,), rows in ndcg_rows.partition_by("domain", as_dict=True).items():
            gaussian_ndcg, mixture_ndcg = (rows.filter(model=label)["value"].item() for label in models)
            change, p_value = mixture_ndcg / gaussian_ndcg - 1, max(rows["p_value"].drop_nulls())
            print_row(name, domain, f"{gaussian_ndcg:.4f}", f"{mixture_ndcg:.4f}", f"{change:+.1%}", f"{p_value:.2f}")
