"""Load Dask's dashboard when it is first visited. Importing its plots takes half a second, and most runs need none."""

from typing import Any

from distributed import Scheduler
from tornado.httputil import HTTPServerRequest
from tornado.web import Application


def load_on_first_visit(scheduler: Scheduler) -> None:
    """Give a dashboard to a scheduler that was started with `dashboard=False`, and so only listens at its address."""
    scheduler.http_application.add_application(_Loader(scheduler))


class _Loader(Application):
    """It has no pages. The scheduler asks it for any page that is unknown, and then asks the dashboard that it adds."""

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._has_loaded = False

    def find_handler(self, request: HTTPServerRequest, **options: Any) -> Any:
        if not self._has_loaded:
            from distributed.dashboard.scheduler import connect

            self._has_loaded = True
            connect(self._scheduler.http_application, self._scheduler.http_server, self._scheduler)
        return super().find_handler(request, **options)
