"""What any Prefect flow pays to start two Dask workers."""

from distributed import Client, LocalCluster
from prefect import flow


@flow
def empty():
    with LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address="127.0.0.1:0") as cluster, Client(cluster):
        pass


if __name__ == "__main__":
    empty()
