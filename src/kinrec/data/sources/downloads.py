"""Downloading public files into a cache, verified by their checksums."""

import os
from pathlib import Path
from urllib.parse import quote

import pooch

from kinrec.utils.errors import KinrecError
from kinrec.utils.paths import expand_path

HOST = "https://raw.githubusercontent.com"
GRAPHREC = "Wang-Shuo/GraphRec_PyTorch/5768c61f66b238dc057c09535b00eec687daac2c/datasets/Ciao"
CIAO_WITH_TIMES = "yushundong/Graph-Mining-Fairness-Data/2bd4b5cd9a09d87e93c8efc490773cbfa0a7984e/dataset/Epinion&Ciao"
FAIRNESS = "yushundong/Graph-Mining-Fairness-Data/86a17feb5bcfe325c662284d7ac6450cea322755"
LIBMF = "yangjiera/LibMF/c8b9b861fa902c99e4764f7408e2881dd7c39399/dataset/Last.fm"
QREC = "Coder-Yu/QRec/a141bb37cb7706b2f53b2eed5843de3269f9f37f/dataset/FilmTrust"
DTCDR = "fengzhu1/GA-DTCDR/11a1dc6fda5148c8b1ce412ed4e2f0c4f124e2d0/Data"

#: For each file name in the cache or on a mirror: its URL path below HOST, and its SHA-256.
FILES = {
    "ciao/rating_with_timestamp.mat": (
        f"{CIAO_WITH_TIMES}/ciao/rating_with_timestamp.mat",
        "488e9aa5f60e6a52a972795b6402f922fc0d9d273152f4d124a5c5bdefb86a71",
    ),
    "ciao/trustnetwork.mat": (
        f"{GRAPHREC}/trustnetwork.mat",
        "0a8963ed22e6b534ce8d14e478f54ce0af6f5a3440a67ed5a35e62486580ce3a",
    ),
    "ciao/catalog_ciao.txt": (
        f"{FAIRNESS}/ciao/catalog_ciao.txt",
        "fc29d8cdbbb210ac5ce789537dc83481e694b5eb9f2c3a69c4948a182dd03783",
    ),
    "epinions/epinions.zip": (
        f"{FAIRNESS}/epinions/epinions.zip",
        "7eb45830d7cbae511913ed20e82ab4f56760a5e54380dbde7b9e3f9439b53b9a",
    ),
    "epinions/catalog_epinion.txt": (
        f"{FAIRNESS}/epinions/catalog_epinion.txt",
        "a8e966db2d1e55882f81e9730552550f52f6e99215abd8a76c11af0fe5a4614c",
    ),
    "lastfm/user_artists.dat": (
        f"{LIBMF}/user_artists.dat",
        "001400dc3c7d2667fca6e4ea6dc6acc31a9dd28ad5cd0f74cea988c019934d3b",
    ),
    "lastfm/user_friends.dat": (
        f"{LIBMF}/user_friends.dat",
        "9a3a8f7fa5f5ec832335e5b58ed69a4cf27c6f6f6afcde62134810eea46445a7",
    ),
    "lastfm/artists.dat": (f"{LIBMF}/artists.dat", "c173881362c6b28551368fecb3c0be5a6a30a6cd859e1f5775413dfe46d48648"),
    "filmtrust/ratings.txt": (
        f"{QREC}/ratings.txt",
        "241167424e24d588e8871d68641e94ead98d5b3a4f0db01ef3181a74ad35e7a1",
    ),
    "filmtrust/trust.txt": (f"{QREC}/trust.txt", "64573a033add72b988a0fb140fdbc0ad3464cb9821f940007aff6fda44b09603"),
    "douban/book_ratings.dat": (
        f"{DTCDR}/douban_book/ratings.dat",
        "cc1c191fabe2e05e95cd6dbe7be19d13ed3e1b27b80be2050e4f6b4e40945ddd",
    ),
    "douban/music_ratings.dat": (
        f"{DTCDR}/douban_music/ratings.dat",
        "40944be25f79e6cf80ab9acf0dca8f4b9b9fe2724a068702294608883ad46775",
    ),
}


def get_url(name: str) -> str:
    mirror = os.environ.get("KINREC_MIRROR")
    return f"{mirror.rstrip('/')}/{name}" if mirror else f"{HOST}/{quote(FILES[name][0])}"


def download_file(name: str) -> Path:
    """Return the path of the cached file `name`, downloading it if it is missing or fails its checksum."""
    path = expand_path(os.environ.get("KINREC_CACHE") or pooch.os_cache("kinrec")) / name
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel("WARNING")
    try:
        return Path(pooch.retrieve(get_url(name), f"sha256:{FILES[name][1]}", path.name, path.parent))
    except OSError as error:
        if (response := getattr(error, "response", None)) is not None:
            response.close()  # pooch leaves the connection of a failed request open.
        raise KinrecError(f"Cannot fetch {get_url(name)}. You can put the file at {path} yourself. {error}") from error
    except ValueError as error:
        raise KinrecError(f"Cannot use {get_url(name)}. {error}") from error
    finally:
        logger.setLevel(level)
