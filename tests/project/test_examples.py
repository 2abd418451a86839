"""The examples for streaming, on small models with the real ones' inputs and outputs."""

import re
import subprocess
from pathlib import Path

import numpy as np
import onnx

import tvmprec
from examples import chat, transcribe
from tests.support import decoders, graphs
from tests.support.c_programs import build
from tests.support.decoders import FedBack
from tests.support.graphs import weights

VOICE = Path(__file__).parents[2] / "examples/c/voice.c"


def test_chat_runs_only_what_is_new_and_picks_onnx_runtimes_tokens(tmp_path, monkeypatch):
    text = onnx.printer.to_text(source := decoders.decoder(layers=1))
    for old, new in [("ids", "input_ids"), ("mask", "attention_mask"), ("past", "past_key_values")]:
        text = re.sub(rf"\b{old}\b", new, text)
    model = onnx.parser.parse_model(text)
    model.graph.input.append(onnx.helper.make_tensor_value_info("position_ids", 7, [1, "count"]))
    onnx.save(model, tmp_path / "model.onnx")
    for name, value in {"LONGEST_PIECE": 16, "LONGEST_ANSWER": 5, "_SAMPLE_LENGTH": 16}.items():
        monkeypatch.setattr(chat, name, value)
    prompt = decoders.passage(40)[0].tolist()
    chat.compile_decoder(tmp_path / "model.onnx", tmp_path / "model.so", "fp32", prompt)
    generator = chat.Generator(tvmprec.load(tmp_path / "model.so"))
    for tokens in (prompt[:20], prompt, prompt, [3, *prompt]):
        answer = list(generator.continuation(tokens, end=-1))
        logits = decoders.in_pieces(FedBack(source), np.array([tokens + answer]), [])
        assert answer == logits[0, -6:-1].argmax(-1).tolist()
    assert list(generator.continuation(tokens, end=answer[0])) == []


def whisper_decoder():
    """Both branches attend to the tokens so far and to the encoder's result."""
    branch = """{0} () => (float[1,n,9] logits{0}, float[1,1,t,16] own{0}, float[b,1,s,16]
        far{0}) {{
        e{0} = Gather(table, input_ids) q{0} = Unsqueeze(e{0}, one) {1}
        k{0} = Transpose<perm=[0,1,3,2]>(keys{0}) s{0} = MatMul(q{0}, k{0}) p{0} = Softmax(s{0})
        m{0} = MatMul(p{0}, keys{0}) mean{0} = ReduceMean<axes=[2]>(own{0})
        a{0} = Add(m{0}, mean{0})
        x{0} = Squeeze(a{0}, one) logits{0} = MatMul(x{0}, head) }}"""
    first = """owna = Identity(qa) h = MatMul(encoder_hidden_states, w) keysa = Unsqueeze(h, one)
        fara = Identity(keysa)"""
    later = """ownb = Concat<axis=2>("past_key_values.own", qb)
        keysb = Identity("past_key_values.far")
        farb = Identity(empty)"""
    text = f"""g (int64[batch,n] input_ids, float[batch,frames,16] encoder_hidden_states,
        float[batch,1,past,16] "past_key_values.own", float[batch,1,frames,16]
        "past_key_values.far",
        bool[1] use_cache_branch) => (float[batch,n,9] logits, float[batch,1,total,16]
        "present.own",
        float[batch,1,frames,16] "present.far") {{ logits, "present.own", "present.far" = If<
        else_branch = {branch.format("a", first)}, then_branch = {branch.format("b", later)}
        >(use_cache_branch) }}"""
    constants = {"table": weights(9, 16) * 3, "w": weights(16, 16), "head": weights(16, 9)}
    return graphs.model(text, one=[1], empty=np.zeros((0, 1, 1, 16)), **constants)


def test_transcription_picks_onnx_runtimes_tokens(tmp_path, monkeypatch):
    text = "g (float[1,21,16] input_features) => (float[1,21,16] h) { h = Tanh(input_features) }"
    onnx.save(graphs.model(text), tmp_path / "encoder_model.onnx")
    onnx.save(whisper_decoder(), tmp_path / "decoder_model_merged.onnx")
    monkeypatch.setattr(transcribe, "MAX_LENGTH", 12)
    windows = np.random.default_rng(0).normal(size=(2, 1, 21, 16)).astype("float32")
    models = list(map(tvmprec.load, transcribe.compile_whisper(tmp_path, "fp32", windows)))
    start = {f"past_key_values.{x}": np.zeros((1, 1, 0, 16), "float32") for x in ("own", "far")}
    outputs = {name: name.replace("past_key_values", "present") for name in start}
    for window in windows:
        tokens = transcribe.transcribe(*models, window, [1, 2], end=9)
        peer, want = FedBack(whisper_decoder(), start, outputs=outputs), []
        for at, ids in enumerate([[1, 2], *([x] for x in tokens[:-1])]):
            inputs = {"input_ids": np.array([ids]), "use_cache_branch": np.array([at > 0])}
            logits = peer.run(inputs | {"encoder_hidden_states": np.tanh(window)})["logits"]
            want.append(logits[0, -1].argmax())
        assert tokens == want and len(tokens) == 10


def test_voice_detection_from_c_keeps_its_state(tmp_path):
    text = """g (float[1,576] input, float[1,1] state) => (float[1,1] output, float[1,1] stateN) {
        a = Abs(input) level = ReduceMax<axes=[1]>(a) faded = Mul(state, half)
        stateN = Max(level, faded) output = Identity(stateN) }"""
    source, state = graphs.model(text, half=0.7), {"state": "stateN"}
    library = tvmprec.compile(source, tmp_path / "model.so", state=state).library
    sound = np.zeros((9, 512), "int16")
    sound[[2, 8], 9] = 32000
    done = subprocess.run([build(VOICE, library)], input=sound.tobytes(), capture_output=True)
    # The first click fades for two more frames.
    assert done.stdout.decode().split() == ["0.064", "0.160", "0.256", "0.288"]
