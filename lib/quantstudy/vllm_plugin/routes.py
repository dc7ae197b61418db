"""What a study and the middleware in its servers agree on."""

KEY_VARIABLE = "QUANTSTUDY_SERVER_KEY"
PROOF_ROUTE = "/quantstudy/proof"
WORKER_ROUTE = "/quantstudy/workers/"
IN_FLIGHT_ROUTE = "/quantstudy/in-flight"
