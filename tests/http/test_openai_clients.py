"""OpenAI's routes, called by its SDK and by LangChain."""

import pytest

from tests.http.text_models import write_text_models
from tests.support import Server, write_model
from tests.test_docs import blocks

# The SDK marks the completions route as deprecated.
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:deprecated")]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("clients"), {"TENSORGATE_API_KEYS": "right"}
    with Server(folder, write_text_models(folder / "models"), env=env) as server:
        yield (server,)


@pytest.fixture
def openai():
    return pytest.importorskip("openai")


@pytest.fixture(params=["/v1", "/openai/v1"])
def options(server, openai, request, monkeypatch):
    for name in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    with openai.DefaultHttpxClient(trust_env=False) as http:
        url = server.url + request.param
        yield {"base_url": url, "api_key": "right", "http_client": http, "max_retries": 0}


def said(content):
    return {"model": "talker", "messages": [{"role": "user", "content": content}]}


def test_the_sdk(openai, options):
    client = openai.OpenAI(**options, _strict_response_validation=True)
    assert [x.id for x in client.models.list()] == ["embedder", "once", "ranker", "talker"]
    message = client.chat.completions.create(**said("a b")).choices[0].message
    assert message.content == "A B "
    again = [message, {"role": "user", "content": "c"}]
    usage = {"include_usage": True}
    with client.chat.completions.stream(model="talker", messages=again, stream_options=usage) as s:
        whole = s.get_final_completion()
    assert (whole.choices[0].message.content, whole.usage.total_tokens) == ("C ", 2)
    assert client.completions.create(model="once", prompt="a").choices[0].text == "all at once"
    # The SDK asks for base64, which its own strict check would refuse.
    reply = openai.OpenAI(**options).embeddings.create(model="embedder", input=["a cat"])
    assert reply.data[0].embedding == [5, 4, 0.5]


def test_the_sdks_errors(openai, options):
    chat = openai.OpenAI(**options).chat.completions
    with pytest.raises(openai.BadRequestError) as raised:
        chat.create(**said("a"), n=2)
    assert raised.value.param == "n"
    with pytest.raises(openai.APIError, match="a secret"):
        list(chat.create(**said("a fail"), stream=True))
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(**options | {"api_key": "wrong"}).chat.completions.create(**said("a"))


def test_langchain(options):
    langchain = pytest.importorskip("langchain_openai")
    embeddings = langchain.OpenAIEmbeddings(
        model="embedder", check_embedding_ctx_length=False, **options
    )
    assert embeddings.embed_documents(["a cat", "b"]) == [[5, 4, 0.5], [1, 4, 0.5]]
    chat = langchain.ChatOpenAI(model="talker", max_tokens=2, stream_usage=True, **options)
    first, *rest = chat.stream("a b c")
    whole = sum(rest, first)
    assert (whole.content, whole.response_metadata["finish_reason"]) == ("A B ", "length")
    assert whole.usage_metadata["total_tokens"] == 5
    assert langchain.OpenAI(model="talker", **options).invoke("a") == "A "


def test_the_manuals_relay(openai, serve, repository, tmp_path):
    engine = serve(write_text_models(tmp_path / "engine"))
    (config,), source = blocks("docs/openai.md", "toml"), blocks("docs/openai.md", "python")[-1]
    config = config.replace("http://localhost:9000", engine.url).replace("my-llm", "talker")
    write_model(repository, "relay", source, config=config)
    relay = serve(repository, env={"NO_PROXY": "*"})
    body = said("a b c") | {"model": "relay", "max_tokens": 2}
    (choice,) = relay.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("A B ", "length")
