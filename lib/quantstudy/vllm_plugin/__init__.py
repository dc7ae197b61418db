"""All code that runs inside vLLM's processes, and every patch to vLLM. No other package imports vLLM."""

# What a study and the middleware in its servers agree on.
KEY_VARIABLE = "QUANTSTUDY_SERVER_KEY"
PROOF_ROUTE = "/quantstudy/proof"
WORKER_ROUTE = "/quantstudy/workers/"
IN_FLIGHT_ROUTE = "/quantstudy/in-flight"
UNTIMED = "untimed"  # in the id of a request that is asked for its answer alone
