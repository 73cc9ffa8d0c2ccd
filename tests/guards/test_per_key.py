from stormsail.errors import CircuitOpenError
from stormsail.guards import Breaker, PerKey, dependencies


async def test_one_keys_failures_leave_the_others_alone(clock):
    tenants = PerKey("tenants", breaker=Breaker(1))

    @tenants.guard(key=lambda tenant, size: tenant, fallback=type)
    async def share(tenant, size):
        return 1 / size

    assert await share("acme", 0) is ZeroDivisionError
    assert [await share("acme", 1), await share("zenith", size=1)] == [CircuitOpenError, 1]
    assert (tenants["acme"].name, tenants["acme"].group) == ("tenants[acme]", "tenants")


def test_a_flood_of_keys_is_bounded_and_spares_open_and_busy_ones():
    hosts = PerKey("flooded", max_keys=10)
    hosts["down"].force_open()
    busy = hosts["busy"]
    for number in range(500):
        hosts[number].guard(lambda: None)()
    assert sum(dependency.group == "flooded" for dependency in dependencies()) == 11
    assert (hosts["down"].state, hosts["busy"], len(hosts)) == ("open", busy, 10)


def test_threads_agree_on_a_keys_dependency(in_threads):
    hosts = PerKey("hosts", max_keys=5)
    results = in_threads(8, lambda: [hosts[number] for number in range(50)])
    assert all(result == results[0] for result in results)
    assert len(set(results[0])) == 50


def test_new_settings_reach_present_and_future_keys():
    hosts = PerKey("hosts")
    present = hosts["a\n" * 1000]
    hosts.configure(timeout=3)
    assert present.settings.timeout == hosts["future"].settings.timeout == 3
