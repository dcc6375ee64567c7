"""The ways in which a job ends early. None of them loses a row that was saved."""

from jaxserve.protocol import ConfigError, JaxserveError, Unavailable


class TooManyErrors(JaxserveError):
    """More rows failed than `max_error_rate` allows."""


class JobChanged(ConfigError):
    """The output belongs to a job with other input, other settings or another fingerprint."""


class JobBusy(JaxserveError):
    """Another run is working on this output."""


class JobStopped(Unavailable):
    """An engine, a server or the storage is out of service. The same call resumes the job."""


EXIT_STATUSES = {TooManyErrors: 3, JobChanged: 4, JobBusy: 5, JobStopped: 75}  # the last is EX_TEMPFAIL
