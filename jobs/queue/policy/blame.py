"""Which failures are a host's own. A URL's attempt is stored when it is released, and taken back if it is excused."""

from jobs.queue.policy.host_state import HostState, Round, Span, Stamp

_MOST_SPANS, _MOST_EXCEPTIONS = 32, 256  # Beyond these, older failures are forgiven too.


def blaming_the_urls(host: HostState, ended: Round) -> HostState:
    return host._replace(blamed_at=max(host.blamed_at, ended.last_failed))


def excusing_the_urls(host: HostState, ended: Round) -> HostState:
    """Spans are joined where no blamed release lies between them. So are the oldest, if there are too many."""
    spans = [*host.excused, Span(ended.first_failed, ended.last_failed)]
    if host.excused and host.blamed_at <= host.excused[-1].last:
        spans[-2:] = [_joined(*spans[-2:])]
    if len(spans) > _MOST_SPANS:
        spans[:2] = [_joined(*spans[:2])]
    return host._replace(excused=tuple(spans))


def blaming_the_first_url(host: HostState, ended: Round) -> HostState:
    """It may be a dead one, which made the crawler skip all the others. Then it would do so in every round."""
    others = (stamp for stamp in host.not_excused if stamp.crc != ended.first_crc)
    stamps = (*others, Stamp(ended.first_failed, ended.first_crc))
    return excusing_the_urls(host, ended)._replace(not_excused=stamps[-_MOST_EXCEPTIONS:])


def last_judged(host: HostState) -> int:
    """The latest release whose failures have had a verdict."""
    return max(host.blamed_at, host.excused[-1].last if host.excused else 0)


def _joined(one: Span, other: Span) -> Span:
    return Span(min(one.first, other.first), max(one.last, other.last))
