"""A graph of steps that share a state: retrieve, grade, top up when too few are left, generate."""

import ranktrace as rt
from benchmarks.pipelines.library import CrossEncoder, as_document, complete, keyword_search, vector_search

grader = CrossEncoder("grader")


@rt.operator("retrieve")
def vectorstore(question, k=8):
    return [as_document(chunk) for chunk, _ in vector_search(question, k)]


@rt.operator("filter")
def grade_documents(question, documents):
    relevant = []
    for document in documents:
        if grader.predict([(question, document.page_content)])[0] > 0:
            relevant.append(document)
    return relevant


@rt.operator("retrieve")
def web_search(question, max_results=3):
    return [as_document(chunk) for chunk, _ in keyword_search(question, max_results)]


def retrieve_node(state):
    return {"documents": vectorstore(state["question"])}


def grade_node(state):
    documents = grade_documents(state["question"], state["documents"])
    return {"documents": documents, "needs_web": len(documents) < 5}


def web_node(state):
    return {"documents": state["documents"] + web_search(state["question"])}


@rt.pipeline
def search(question):
    state = {"question": question}
    state.update(retrieve_node(state))
    state.update(grade_node(state))
    if state["needs_web"]:
        state.update(web_node(state))
    generation = complete(" ".join(document.page_content for document in state["documents"]))
    return {"answer": generation, "results": state["documents"]}
