import httpx
import pytest
from huggingface_hub import hf_hub_download


def hub_file(model, name):
    try:
        return hf_hub_download(model, name)
    except (OSError, httpx.HTTPError) as error:
        pytest.skip(f"the model hub cannot be reached: {error}")
