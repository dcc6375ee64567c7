"""Reading the policy file, and the gateway's flags."""

import hashlib
import re

import pytest

from jaxserve.fleet import policy
from jaxserve.protocol import ConfigError
from tests.fleet.cluster import hashed

CLEAN = f"""
features: {{fallback: no}}
tiers:
  free: &free {{requests_per_minute: 1_000, features: {{rules: false}}}}
  pro: {{<<: *free, weight: 2.5}}
tenants:
  no: {{tier: pro, keys: ["{hashed("k")}"]}}
  0123: {{}}
"""


@pytest.mark.parametrize(
    "saved", [CLEAN.encode(), CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), CLEAN.encode("utf-16")]
)
def test_names_stay_text_and_a_tier_inherits_the_features_that_it_does_not_set(saved):
    read = policy.parse(saved, "p.yaml")
    assert (list(read.tenants), read.key_holders) == (["no", "0123"], {hashlib.sha256(b"k").hexdigest(): "no"})
    pro = read.resolved_tiers["pro"]
    assert (pro.requests_per_minute, pro.weight, pro.features.rules, pro.features.fallback) == (1000, 2.5, False, False)
    assert read.resolved_tiers[""].features.rules


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tenant: {}", "tenant: is not a known key"),
        ("tenants:", "tenants: Input should be a valid dictionary"),
        ("tenants: {a: {keys: [secret]}}", "tenants.a.keys.0: must be `sha256:`"),
        ("tenants: {a: {tier: gold}}", "'a' has the tier 'gold'"),
        ("tenants: {a: {}, a: {}}", "has 'a' twice"),
        (f"tenants: {{a: {{keys: ['{hashed('k')}']}}}}\nadmin_keys: ['{hashed('k')}']", "have the same key"),
        ("tiers: {a: {concurrency: 0}}", "tiers.a.concurrency: Input should be greater than or equal to 1"),
        ("tiers: {a: {weight: nan}}", "tiers.a.weight"),
        ("oidc: [{issuer: 'http://id.test', audience: a}]", "must be an https:// URL"),
        ("replicas: [nowhere]", "must be HOST:PORT"),
        ("routes: {m: {split: {a: 0}}}", "all 0"),
        ("a: " + "[" * 50 + "]" * 50, "nested deeper"),
        ("a: &a [1, 1]\n" + "".join(f"a{i}: &a [{'*a, ' * 9}]\n" for i in range(9)), "over 2000000 values"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_and_no_key_is_quoted(text, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)) as error:
        policy.parse(text.encode(), "p.yaml")
    assert "secret" not in str(error.value)


def test_the_policies_in_the_manual_can_be_read(pytestconfig):
    pages = "".join((pytestconfig.rootpath / "docs" / name).read_text() for name in ("tenants.md", "gateway.md"))
    examples = re.findall(r"```yaml\n(.*?)```", pages, re.S)
    assert len(examples) >= 3
    for example in examples:
        assert policy.parse(example.encode(), "example") != policy.Policy()


def test_a_new_key_comes_with_its_hash(jaxserve):
    key, digest = (line.split()[1] for line in jaxserve("key").out.splitlines())
    assert (digest, len(key) > 40) == (hashed(key), True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "a gateway needs replicas"),
        (["--replica=nowhere"], "must be HOST:PORT"),
        (["--replica=127.0.0.1:1", "--redis=redis://:secret/@127.0.0.1"], "percent-encode"),
        (["--replica=127.0.0.1:1", "--replica-certfile=a"], "both replica_certfile and replica_keyfile"),
        (["--policy=missing.yaml"], "cannot read the policy missing.yaml"),
    ],
)
def test_a_gateway_refuses_a_bad_flag_by_name(spawn, flags, cause):
    process = spawn("gateway", "--port=0", "--grpc-port=0", *flags, module="tests.fleet.drawn")
    assert (process.finish(), cause in process.seen, "secret" in process.seen) == (1, True, False), process.seen
