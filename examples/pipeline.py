"""Image classification in two stages, whose activations go from worker to worker."""

import images
import stages
import web
from fastapi import FastAPI, Request, Response

import aiotensor as at

app = FastAPI(openapi_url=None)


@app.post("/classify")
async def classes(request: Request) -> Response:
    image, top = await images.read(request)
    then = request.app.state.pools[1].pick()
    result = await at.rpc_call(web.workers(request), stages.begin, image, then, top)
    return web.json_response({"classes": result["classes"]})


if __name__ == "__main__":
    options = web.arguments(__doc__, images.CONNECTIONS).parse_args()
    web.run(app, options, lambda: stages.spawn(options.workers))
