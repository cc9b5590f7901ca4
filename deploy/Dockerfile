# deploy/release builds this, in a folder that holds the static binary and the licence.
FROM scratch
COPY bin/hangup /usr/local/bin/hangup
COPY share/doc/hangup/LICENSE /usr/share/doc/hangup/LICENSE
ENV PATH=/usr/local/bin
LABEL org.opencontainers.image.title=hangup org.opencontainers.image.licenses=Apache-2.0
ENTRYPOINT ["hangup"]
CMD ["serve"]
