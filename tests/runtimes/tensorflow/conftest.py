"""SavedModels of every generation, exported here with TensorFlow itself."""

import warnings

import numpy as np
import pytest


@pytest.fixture(scope="session")
def tf():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import tensorflow

    return tensorflow


@pytest.fixture(scope="session")
def exported(tf, tmp_path_factory):
    """A repository, and each TF2 model's own function by name."""
    repository = tmp_path_factory.mktemp("saved_models")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        export_tf1(tf, repository / "linear/00000007")
        direct = {
            "photos": export_keras(tf, repository / "photos/1"),
            "words": export_lookup(tf, repository / "words/1"),
            "toolbox": export_toolbox(tf, repository / "toolbox/1"),
        }
    return repository, direct


def export_tf1(tf, folder):
    """3x + 1, with tf.Example signatures, a reference variable and a misdeclared input."""
    v1 = tf.compat.v1
    info, define = v1.saved_model.build_tensor_info, v1.saved_model.build_signature_def
    with tf.Graph().as_default(), v1.Session() as session:
        slope = v1.Variable(3.0, use_resource=False)
        total = v1.Variable(0.0, use_resource=False)
        x = v1.placeholder(tf.float32, [None, 1])
        step = v1.placeholder(tf.float32, [])
        records = v1.placeholder(tf.string, [None])
        parsed = v1.parse_example(records, {"x": tf.io.FixedLenFeature([1], tf.float32)})["x"]
        score = parsed * slope + 1
        scores = tf.concat([score, -score], axis=1)
        classes = tf.tile([["up", "down"]], [tf.shape(records)[0], 1])
        misdeclared = v1.TensorInfo(name=records.name, dtype=tf.float32.as_datatype_enum)
        examples = {"inputs": info(records)}
        signatures = {
            "serving_default": define({"x": info(x)}, {"y": info(x * slope + 1)}, "predict"),
            "regress": define({"inputs": misdeclared}, {"outputs": info(score)}),
            "regress_wide": define(examples, {"outputs": info(scores)}),
            "classify": define(examples, {"scores": info(scores), "classes": info(classes)}),
            "scores_only": define(examples, {"scores": info(scores)}),
            "classes_only": define(examples, {"classes": info(classes)}),
            "add": define({"step": info(step)}, {"total": info(v1.assign_add(total, step))}),
            "total": define({}, {"total": info(total)}),
            "same": define({"x": info(x)}, {"a": info(x), "b": info(x)}),
        }
        session.run(v1.global_variables_initializer())
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()


def export_keras(tf, folder):
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    network = keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            layers.Conv2D(4, 3, activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(3, activation="softmax"),
        ]
    )

    def decode(jpeg):
        return tf.image.resize(tf.io.decode_jpeg(jpeg, channels=3), (16, 16)) / 255

    def classify(jpeg):
        return {"scores": network(tf.map_fn(decode, jpeg, fn_output_signature=tf.float32))}

    archive = keras.export.ExportArchive()
    archive.track(network)
    archive.add_endpoint("serve", classify, [tf.TensorSpec([None], tf.string, "jpeg")])
    archive.write_out(str(folder), verbose=False)
    return classify


def export_lookup(tf, folder):
    """Its vocabulary is an asset, and the original file is gone by the time that it is served."""
    vocabulary = folder.parents[1] / ".vocabulary.txt"
    vocabulary.write_text("tea\ncoffee\nköln\n", "utf-8")
    index = tf.lookup.TextFileIndex
    module = tf.Module()
    module.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(
            str(vocabulary), tf.string, index.WHOLE_LINE, tf.int64, index.LINE_NUMBER
        ),
        default_value=-1,
    )

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "word")])
    def look_up(word):
        return {"id": module.table.lookup(word), "word_bytes": word + "\0"}

    tf.saved_model.save(module, str(folder), signatures=look_up)
    vocabulary.unlink()
    return look_up


def export_toolbox(tf, folder):
    module = tf.Module()
    module.calls = tf.Variable(0, dtype=tf.int64)

    def signature(function, *specs):
        return tf.function(function).get_concrete_function(*specs)

    def pick(slot):
        return {"prime": tf.gather(np.array([2, 3, 5], np.int64), slot)}

    def unimplemented(x):
        odd, even = (tf.broadcast_to(x, shape * 4) for shape in ([2, 1], [1, 2]))
        return {"y": odd + even}

    signatures = {
        "serving_default": signature(pick, tf.TensorSpec([1], tf.int32, "slot")),
        "count": signature(
            lambda by: {"calls": module.calls.assign_add(by)}, tf.TensorSpec([], tf.int64, "by")
        ),
        "length": signature(
            lambda text: {"length": tf.strings.length(text), "twice": text + text},
            tf.TensorSpec([], tf.string, "text"),
        ),
        "broadcast": signature(unimplemented, tf.TensorSpec([None], tf.float32, "x")),
        "brain": signature(lambda x: {"y": x}, tf.TensorSpec([None], tf.bfloat16, "x")),
    }
    tf.saved_model.save(module, str(folder), signatures=signatures)
    return pick
