"""The Dask back end: each worker bins and holds a range of partitions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from sapwood.boosting.backend import Backend, Booster
from sapwood.boosting.booster import CPU_BACKEND
from sapwood.boosting.dataset import BinnedDataset, BinningJob, plan_dataset
from sapwood.boosting.linear_init import LinearTerms
from sapwood.boosting.problem import BoosterParams, Problem
from sapwood.boosting.state import create_settings
from sapwood.distributed.actors import ActorPool, Assignment, ShardActor
from sapwood.distributed.booster import ClusterBooster
from sapwood.distributed.client import Client, Future, WorkerPartitions, wait_for_workers


@dataclass(frozen=True, eq=False)
class RemoteDataset(BinnedDataset):
    """A dataset whose rows are all in the actors."""

    pool: ActorPool = field(kw_only=True)

    def map_shards[Result](self, function: Callable[[BinnedDataset], Result]) -> list[Result]:
        return self.pool.call(_apply_to_data, function)


def _apply_to_data[Result](actor: ShardActor, function: Callable[[BinnedDataset], Result]) -> Result:
    return function(actor.data)


@dataclass(frozen=True)
class DaskBackend(Backend):
    pool: ActorPool

    @property
    def local(self) -> Backend:
        return CPU_BACKEND

    def build_dataset(
        self, problem: Problem, roles: np.ndarray | None = None, like: BinnedDataset | None = None
    ) -> BinnedDataset:
        spec, jobs = plan_dataset(problem, roles)
        addresses = wait_for_workers(self.pool.client)
        owners = [_assign_partitions(part.sizes, len(addresses)) for part in problem.parts]
        assignments, used, first_row = [], np.unique(np.concatenate(owners)).tolist(), 0
        for worker in used:
            n_rows, worker_jobs = [], []
            for part, owner, (partitions, function) in zip(problem.parts, owners, jobs, strict=True):
                indices = np.flatnonzero(owner == worker).tolist()
                n_rows.append(sum(part.sizes[index] for index in indices))
                if indices:
                    worker_jobs.append((partitions.select(indices), function))
            concatenate = partial(spec.concatenate_partitions, n_rows=sum(n_rows), first_row=first_row)
            assignments.append(Assignment(concatenate, partial(self._submit_binning, worker_jobs)))
            first_row += n_rows[0]
        self.pool.assign(assignments, [addresses[worker] for worker in used])
        return RemoteDataset(**vars(spec.concatenate_partitions([], 1, 0)), pool=self.pool)

    def create_booster(
        self,
        data: BinnedDataset,
        params: BoosterParams,
        max_rounds: int,
        n_threads: int,
        n_iter_no_change: int = 0,
        linear_terms: LinearTerms | None = None,
    ) -> Booster:
        settings = create_settings(data, params, n_iter_no_change)
        return ClusterBooster(self.pool, data, settings, max_rounds, linear_terms)

    def _submit_binning(self, jobs: list[BinningJob]) -> list[Future]:
        futures = []
        for partitions, function in jobs:
            if isinstance(partitions, WorkerPartitions):
                futures += partitions.map(function).submit()
            else:
                futures += [self.pool.client.scatter([each], hash=False)[0] for each in partitions.collect(function)]
        return futures


def _assign_partitions(sizes: Sequence[int], n_workers: int) -> np.ndarray:
    """Divide the rows equally among the workers, and give each partition to the owner of its middle row."""
    return (2 * np.cumsum(sizes) - sizes) * n_workers // (2 * sum(sizes))


@contextmanager
def open_dask_backend(client: Client, n_jobs: int | None) -> Iterator[Backend]:
    """The workers release the binned rows on exit, even after an error."""
    pool = ActorPool(client, n_jobs)
    try:
        yield DaskBackend(pool)
    finally:
        pool.release()
